"""Approvals in Slack. Only `client` uses slack_sdk, and it imports that when it is first needed."""
