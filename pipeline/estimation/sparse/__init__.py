"""The `entropic` estimator, whose cost follows the occupied cells and not the cross of all attributes.

Arrays of counts have shape [cell, sibling], over the cells in which the parent has persons.
"""
