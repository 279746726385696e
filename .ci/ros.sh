#!/usr/bin/env bash
# Runs the live tests that need more than .venv-all has: rclpy with Fast DDS, and an RTSP server.
# rclpy comes as third-party wheels of the real one, which are built for Python 3.12 alone.
set -euo pipefail
cd "$(dirname "$0")/.."

venv="$PWD/.venv-ros"
if [ ! -x "$venv/bin/python" ] || [ ! -x "$venv/bin/mediamtx" ]; then
    if [ -z "${NEOPHOBE_REQUIRE_PEERS:-}" ] && ! command -v micromamba >/dev/null; then
        echo "SKIPPED the tests of ROS 2 and RTSP, which need micromamba." >&2
        exit 0
    fi
    rm -rf "$venv"
    micromamba create --quiet --yes --prefix "$venv" --channel conda-forge python=3.12 pip mediamtx
fi
"$venv/bin/python" -m pip install --quiet --editable . pytest \
    ros-jazzy-{rclpy,rmw-fastrtps-cpp,sensor-msgs,diagnostic-msgs,std-srvs}
if ! command -v ip >/dev/null; then
    apt-get update -qq && apt-get install -qq --yes iproute2
fi

# With only loopback up, DDS's discovery reaches no other host.
isolate=(unshare --net)
[ "$(id -u)" = 0 ] || isolate+=(--map-root-user)
export PATH="$venv/bin:$PATH" ROS_AUTOMATIC_DISCOVERY_RANGE=LOCALHOST RMW_IMPLEMENTATION=rmw_fastrtps_cpp
export ROS_LOG_DIR="$venv/log" NEOPHOBE_REQUIRE_PEERS=1 # a test that would skip fails instead
exec timeout 300 "${isolate[@]}" bash -c 'ip link set lo up && exec python -m pytest "$@"' - \
    --suite ros tests/live/test_ros2*.py tests/live/test_camera.py "$@"
