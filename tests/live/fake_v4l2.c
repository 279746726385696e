/* A Video4Linux driver for LD_PRELOAD, which makes /dev/video-fake a 64x48 YUYV camera.
 * The file $FAKE_V4L2_FILE holds the image. After each VIDIOC_STREAMON it delivers FRAME_COUNT
 * frames and then hangs, as a stalled USB camera does: VIDIOC_DQBUF blocks forever, or fails
 * with EAGAIN if the file was opened with O_NONBLOCK. */
#include <errno.h>
#include <fcntl.h>
#include <linux/videodev2.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>

enum { WIDTH = 64, HEIGHT = 48, FRAME_BYTES = 2 * WIDTH * HEIGHT, BUFFER_COUNT = 4, FRAME_COUNT = 10 };
static int delivered_count, poll_count;

static int fail(int error) {
    errno = error;
    return -1;
}

static int dequeue_buffer(int descriptor, struct v4l2_buffer *buffer) {
    int is_blocking = !(fcntl(descriptor, F_GETFL) & O_NONBLOCK);
    if (!is_blocking && (delivered_count == FRAME_COUNT || poll_count++ % 4)) return fail(EAGAIN);
    while (delivered_count == FRAME_COUNT) sleep(1);
    buffer->index = delivered_count++ % BUFFER_COUNT;
    buffer->bytesused = FRAME_BYTES;
    return gettimeofday(&buffer->timestamp, NULL);
}

/* Defines `open` and `open64` under other C names, since <fcntl.h> declares them as variadic. */
int open_file(const char *path, int flags, int mode) __asm__("open");
int open_large_file(const char *path, int flags, int mode) __asm__("open64") __attribute__((alias("open")));

int open_file(const char *path, int flags, int mode) {
    if (!strcmp(path, "/dev/video-fake")) path = getenv("FAKE_V4L2_FILE");
    return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

int ioctl(int descriptor, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    if (_IOC_TYPE(request) != 'V') return syscall(SYS_ioctl, descriptor, request, argument);

    switch ((unsigned int)request) {
    case VIDIOC_QUERYCAP:
        ((struct v4l2_capability *)argument)->capabilities = V4L2_CAP_VIDEO_CAPTURE | V4L2_CAP_STREAMING;
        return 0;
    case VIDIOC_G_FMT:
    case VIDIOC_S_FMT:
        ((struct v4l2_format *)argument)->fmt.pix =
            (struct v4l2_pix_format){WIDTH, HEIGHT, V4L2_PIX_FMT_YUYV, V4L2_FIELD_NONE};
        return 0;
    case VIDIOC_G_PARM:
        ((struct v4l2_streamparm *)argument)->parm.capture.timeperframe = (struct v4l2_fract){1, 10};
        return 0;
    case VIDIOC_REQBUFS:
        ((struct v4l2_requestbuffers *)argument)->count = BUFFER_COUNT;
        return 0;
    case VIDIOC_QUERYBUF:
        ((struct v4l2_buffer *)argument)->length = FRAME_BYTES;
        return 0;
    case VIDIOC_STREAMON:
        delivered_count = 0;
        return 0;
    case VIDIOC_DQBUF:
        return dequeue_buffer(descriptor, argument);
    case VIDIOC_G_INPUT:
    case VIDIOC_ENUMINPUT:
    case VIDIOC_QBUF:
    case VIDIOC_STREAMOFF:
        return 0;
    default:
        return fail(ENOTTY);
    }
}
