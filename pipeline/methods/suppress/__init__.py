"""Cell suppression: primary suppression of sensitive cells, and secondary suppression to prevent their derivation."""
