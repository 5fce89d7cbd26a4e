"""The checks. Each takes a ``Lab``, and notes its figures there.

A check that returns has passed. It raises ``NotApplicable`` or ``Unsettled`` for those outcomes,
and any other error is a failure.
"""
