<mujoco model="policyfuzz quadruped">
  <compiler angle="radian"/>
  <option timestep="0.005"/>
  <visual>
    <headlight ambient="0.35 0.35 0.35"/>
  </visual>
  <asset>
    <texture type="skybox" builtin="gradient" rgb1="0.6 0.75 0.9" rgb2="1 1 1" width="32" height="192"/>
    <texture name="floor" type="2d" builtin="checker" rgb1="0.62 0.64 0.66" rgb2="0.5 0.52 0.55" width="64" height="64"/>
    <material name="floor" texture="floor" texuniform="true" texrepeat="2 2"/>
  </asset>
  <default>
    <joint axis="0 1 0" armature="0.01" damping="0.05"/>
    <motor ctrlrange="-12 12"/>
    <!-- Only the trunk and the feet collide, and only with the ground. -->
    <geom contype="0" conaffinity="0" friction="0.8" rgba="0.25 0.27 0.3 1"/>
    <default class="hip">
      <joint axis="1 0 0" range="-0.8 0.8"/>
    </default>
    <default class="motor">
      <geom type="sphere" size="0.04" mass="0.4"/>
    </default>
    <default class="thigh">
      <joint range="-0.8 2.4"/>
      <geom type="capsule" size="0.018" fromto="0 0 0 0 0 -0.16" mass="0.5" rgba="0 0.45 0.7 1"/>
    </default>
    <default class="knee">
      <joint range="-2.7 -0.4"/>
      <geom type="capsule" size="0.011" fromto="0 0 0 0 0 -0.16" mass="0.1"/>
    </default>
    <default class="foot">
      <geom type="sphere" size="0.02" pos="0 0 -0.16" mass="0.03" conaffinity="1"/>
    </default>
  </default>
  <worldbody>
    <light directional="true" pos="0 0 3" dir="0.2 0.3 -1" diffuse="0.5 0.5 0.5"/>
    <geom name="floor" type="plane" size="0 0 0.1" material="floor" rgba="1 1 1 1" contype="1"/>
    <body name="trunk" pos="0 0 0.35">
      <freejoint/>
      <geom type="box" size="0.17 0.06 0.04" mass="4" rgba="0 0.45 0.7 1" conaffinity="1"/>
      <geom type="box" size="0.025 0.04 0.02" pos="0.19 0 0.025" mass="0.1" rgba="0.9 0.6 0 1"/>
      <body name="front_left_hip" pos="0.16 0.06 0">
        <joint name="front_left_hip" class="hip"/>
        <geom class="motor"/>
        <body name="front_left_thigh" pos="0 0.05 0">
          <joint name="front_left_thigh" class="thigh"/>
          <geom class="thigh"/>
          <body name="front_left_shin" pos="0 0 -0.16">
            <joint name="front_left_knee" class="knee"/>
            <geom class="knee"/>
            <geom name="front_left_foot" class="foot"/>
          </body>
        </body>
      </body>
      <body name="front_right_hip" pos="0.16 -0.06 0">
        <joint name="front_right_hip" class="hip"/>
        <geom class="motor"/>
        <body name="front_right_thigh" pos="0 -0.05 0">
          <joint name="front_right_thigh" class="thigh"/>
          <geom class="thigh"/>
          <body name="front_right_shin" pos="0 0 -0.16">
            <joint name="front_right_knee" class="knee"/>
            <geom class="knee"/>
            <geom name="front_right_foot" class="foot"/>
          </body>
        </body>
      </body>
      <body name="rear_left_hip" pos="-0.16 0.06 0">
        <joint name="rear_left_hip" class="hip"/>
        <geom class="motor"/>
        <body name="rear_left_thigh" pos="0 0.05 0">
          <joint name="rear_left_thigh" class="thigh"/>
          <geom class="thigh"/>
          <body name="rear_left_shin" pos="0 0 -0.16">
            <joint name="rear_left_knee" class="knee"/>
            <geom class="knee"/>
            <geom name="rear_left_foot" class="foot"/>
          </body>
        </body>
      </body>
      <body name="rear_right_hip" pos="-0.16 -0.06 0">
        <joint name="rear_right_hip" class="hip"/>
        <geom class="motor"/>
        <body name="rear_right_thigh" pos="0 -0.05 0">
          <joint name="rear_right_thigh" class="thigh"/>
          <geom class="thigh"/>
          <body name="rear_right_shin" pos="0 0 -0.16">
            <joint name="rear_right_knee" class="knee"/>
            <geom class="knee"/>
            <geom name="rear_right_foot" class="foot"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="front_left_hip"/>
    <motor joint="front_left_thigh"/>
    <motor joint="front_left_knee"/>
    <motor joint="front_right_hip"/>
    <motor joint="front_right_thigh"/>
    <motor joint="front_right_knee"/>
    <motor joint="rear_left_hip"/>
    <motor joint="rear_left_thigh"/>
    <motor joint="rear_left_knee"/>
    <motor joint="rear_right_hip"/>
    <motor joint="rear_right_thigh"/>
    <motor joint="rear_right_knee"/>
  </actuator>
</mujoco>
