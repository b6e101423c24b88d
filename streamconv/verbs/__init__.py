"""What a user can do, a file for each verb, with the type of its result."""
