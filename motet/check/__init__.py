"""`motet check`: does this checkpoint speak correctly on this machine?"""
