"""The admin port: state, explanations, settings and the dashboard."""
