"""`skerry plan`. Imports no other command."""
