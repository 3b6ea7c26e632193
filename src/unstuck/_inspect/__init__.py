"""Looks at users' objects. The answer is same, different or unknown.

`walk.py` is the walk, and `kinds.py` and `bytecode.py` read for it. They also read for the two
digests that released files hold, whose order of visits is part of their format: `digests.py`, and
`contents.py` of map's resume file.
"""
