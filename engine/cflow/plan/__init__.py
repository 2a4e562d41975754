"""What a plan is, the tools with which each kind of block writes its tasks, and the planner."""
