"""What each tensor is to the model: roles, fused groups, expert stacks, and facts from the config."""
