"""The public calls for the limit: from their arguments, through an engine, to a Dataset."""
