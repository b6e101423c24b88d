"""From a checkpoint and the options to a `Plan`, by headers and side files alone. `planner.make_plan` is the way in."""
