"""From runs to statistics, reports and verdicts."""
