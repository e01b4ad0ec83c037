"""One class for each rule: its arguments, and which of them feed the rule."""
