"""The step machine, the decision on each update, and the views of both that plugins get."""
