"""Studies, which collect answers from respondents."""
