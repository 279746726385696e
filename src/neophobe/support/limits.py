"""Maximum sizes of a batch and of an input."""

from neophobe.errors import NeophobeError

MAX_BATCH_FRAMES = 16
MAX_BATCH_ROWS = 8192
MAX_BATCH_VALUES = 1 << 19  # rows x channels
MAX_CHUNK_VALUES = 1 << 20  # decoded at a time from a Parquet or HDF5 file

MAX_PIXELS = 64_000_000  # per image
MAX_CHANNELS = 4096  # per stream
MAX_MESSAGE_BYTES = 256 << 20
MAX_TREE_BYTES = 16 << 20  # per Protobuf or JSON message other than an image; parsing multiplies the size
MAX_CHUNK_BYTES = 1 << 30  # per decompressed chunk of a bag
MAX_BUFFERED_BYTES = 2 << 30  # total of a bag's chunks that overlap in time
MAX_ULOG_BYTES = 1 << 30
MAX_NESTING_DEPTH = 32  # of message types
MAX_FIELD_COUNT = 16 * MAX_CHANNELS  # per message; a list of numbers counts once
MAX_NAME_CHARACTERS = 1024  # of a field's path, or of a name inside a message
MAX_CHUNK_RECORDS = 1 << 22  # per chunk of a bag
MAX_LINE_CHARACTERS = 1 << 20  # in a text table or a message definition
MAX_COMPRESSION_RATIO = 200  # decoded bytes, characters or values, per stored byte
_RATIO_EXEMPT_SIZE = 8 << 20


def compute_batch_row_count(channel_count: int) -> int:
    """Return the number of rows in a full batch of a stream with `channel_count` channels."""
    return min(MAX_BATCH_ROWS, MAX_BATCH_VALUES // max(channel_count, 1))


def require_compression_ratio(decoded_size: int, stored_bytes: int) -> None:
    """Raise NeophobeError for a decompression bomb. `decoded_size` counts characters or values."""
    if decoded_size > _RATIO_EXEMPT_SIZE + MAX_COMPRESSION_RATIO * stored_bytes:
        raise NeophobeError(
            f"{stored_bytes:,} bytes of it decompress to {decoded_size:,} characters or values, past "
            f"the limit of {MAX_COMPRESSION_RATIO} per byte. If that is intended, save it as plain CSV."
        )


def require_image_size(width: int, height: int, error: type[NeophobeError] = NeophobeError) -> None:
    """Raise `error` if an image of `width` x `height` exceeds MAX_PIXELS."""
    if width * height > MAX_PIXELS:
        raise error(f"an image of {width} x {height} is past the limit of {MAX_PIXELS:,} pixels.")
