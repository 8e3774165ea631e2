"""A report and its verdicts as tables, CSV, Markdown, JUnit and HTML."""
