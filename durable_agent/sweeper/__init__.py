"""The process beside each worker that repairs what crashes and lost messages leave behind."""
