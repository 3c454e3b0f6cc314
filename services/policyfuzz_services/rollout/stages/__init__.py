"""What happens between the simulator and the policy, one file each."""
