"""Tables on demand: new tables from the stored records and keys of a finished cell key release."""
