"""Where values come in on one rank: the user's ``Recorder``, and the ``Collector`` behind it."""
