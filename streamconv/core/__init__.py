"""The values that the other folders pass around: dtypes, views, tensors, names, ops and the plan."""
