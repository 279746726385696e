"""Lets neophobe stop and slow a robot, as docs/responses.md describes.

ros2 launch examples/responses.launch.py model:=robot.neophobe base:=diff_drive_controller/cmd_vel
"""

from pathlib import Path

from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument, ExecuteProcess
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node

ARGUMENTS = {  # the default and description of each
    "model": (None, "A file written by `neophobe learn`."),
    "base": (None, "The topic from which the base takes its velocity. Only twist_mux may publish on it."),
    "respond": ("stop", "As for --respond, such as stop,place=slow."),
    "slow_to": ("30%", "As for --slow-to."),
    "max_speed": ("0", "As for --max-speed, which a slow_to in m/s needs. 0 means unknown."),
    "use_stamped": ("true", "Whether velocities are TwistStamped, or else Twist."),
    "namespace": ("/", "The robot's namespace, in which Nav2 also runs."),
    "twist_mux": (str(Path(__file__).resolve().with_name("twist_mux.yaml")), "twist_mux's configuration."),
    "black_box": ("black_box", "The directory for clips."),
}


def generate_launch_description():
    arguments = {name: LaunchConfiguration(name) for name in ARGUMENTS}
    watch = ["neophobe", "watch", arguments["model"], ["ros2:", arguments["namespace"], "/neophobe"]]
    watch += ["--respond", arguments["respond"], "--slow-to", arguments["slow_to"]]
    watch += ["--max-speed", arguments["max_speed"], "-o", arguments["black_box"]]
    return LaunchDescription(
        [
            *(
                DeclareLaunchArgument(name, default_value=default, description=description)
                for name, (default, description) in ARGUMENTS.items()
            ),
            ExecuteProcess(cmd=watch, output="screen", respawn=True, respawn_delay=2.0),
            Node(
                package="twist_mux",
                executable="twist_mux",
                namespace=arguments["namespace"],
                parameters=[arguments["twist_mux"], {"use_stamped": arguments["use_stamped"]}],
                remappings=[("cmd_vel_out", arguments["base"])],
                output="screen",
            ),
        ]
    )
