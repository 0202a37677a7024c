"""Shadow mode: what drafts would gain, measured on finished answers of a stock target."""
