"""The step protocols, and the code that protection methods share. To add a method, start with `protocols`."""
