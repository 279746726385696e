# twist_mux forwards the highest-priority input that has not timed out. A lock blocks all lower priorities.
# Topics are relative to the namespace. Timeouts are in seconds, and must have a decimal point.
/**:
  ros__parameters:
    topics:
      navigation:
        topic: cmd_vel
        timeout: 0.5
        priority: 10
      # Zero velocity while neophobe stops the robot. Its priority equals the lock's, so it is not blocked.
      brake:
        topic: neophobe/brake
        timeout: 0.25
        priority: 50
      # Above the lock, so that a person can drive the robot away from what stopped it.
      joystick:
        topic: cmd_vel_joy
        timeout: 0.5
        priority: 100
    locks:
      # A timeout also locks, which stops the robot while neophobe is not running. 0.0 would disable that.
      neophobe:
        topic: neophobe/stop
        timeout: 0.5
        priority: 50
