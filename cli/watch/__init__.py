"""`skerry status`, `report` and the steering commands. Imports no other command."""
