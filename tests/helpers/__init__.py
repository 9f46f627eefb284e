"""What several test files share: small runs, cases and fixtures."""
