"""A legged robot in a MuJoCo scene, under a policy that sets the targets of its joints."""
