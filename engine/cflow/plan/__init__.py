"""What a plan is, and the tools with which each kind of block writes its tasks into one."""
