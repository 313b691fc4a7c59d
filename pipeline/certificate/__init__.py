"""The certificate: one readable page that restates the manifest of a release."""
