"""The causal language-model task. Imports no other task."""
