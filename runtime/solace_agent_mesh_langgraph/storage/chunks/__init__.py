"""Serialised values as trees of chunks, so that what two values share is stored once.

A step's state is mostly the last step's. `Splitter` cuts its bytes along their own structure, and
each chunk is named by its digest. Joining the chunks gives the serialiser's very bytes.
"""
