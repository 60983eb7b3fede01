"""What users write (profiles, directives, the `[manager]` table), and its parsing."""
