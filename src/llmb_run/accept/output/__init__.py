"""What an acceptance shows: its text, JSON and JUnit, and the page to print and sign."""
