"""The vocabulary that every other layer shares: settings, records and the two interfaces."""
