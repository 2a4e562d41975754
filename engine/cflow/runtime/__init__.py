"""Running a model: the plan, its interpreter, the workers and the Engine."""
