"""`task: custom`: the export of a model that only the user's own code builds."""
