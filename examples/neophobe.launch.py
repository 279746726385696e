"""Watches a robot from ROS 2: ros2 launch examples/neophobe.launch.py model:=robot.neophobe"""

from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument, ExecuteProcess
from launch.substitutions import LaunchConfiguration


def generate_launch_description():
    model, node, black_box = map(LaunchConfiguration, ("model", "node", "black_box"))
    return LaunchDescription(
        [
            DeclareLaunchArgument("model", description="A file written by `neophobe learn`."),
            DeclareLaunchArgument("node", default_value="/neophobe", description="Namespace and name."),
            DeclareLaunchArgument(
                "black_box", default_value="black_box", description="The directory for clips."
            ),
            ExecuteProcess(
                cmd=["neophobe", "watch", model, ["ros2:", node], "-o", black_box],
                output="screen",
                respawn=True,
                respawn_delay=2.0,
            ),
        ]
    )
