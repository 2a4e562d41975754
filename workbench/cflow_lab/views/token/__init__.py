"""Inside one token: where its time goes, and which experts it chooses."""
