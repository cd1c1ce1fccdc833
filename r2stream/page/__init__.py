"""What the dashboard, a report and a plot show. Every panel is given one `Scope`, and picks no rows of its own."""
