"""Measures what recordings contain, and selects the streams and channels to learn."""

from neophobe.survey.selection import Selection, select
from neophobe.survey.statistics import ChannelSurvey, StreamSurvey, Survey, survey

__all__ = ["ChannelSurvey", "Selection", "StreamSurvey", "Survey", "select", "survey"]
