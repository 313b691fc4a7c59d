"""The accuracy report of a release, and the HTML and chart components that it shares with a study."""
