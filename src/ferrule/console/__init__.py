"""Web pages for people: those who answer a question, those who approve, and operators."""
