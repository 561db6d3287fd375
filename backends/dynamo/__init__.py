"""The backend under Dynamo: its entry, and what keeps Dynamo from tracing or checking wrongly."""
