"""Fuzz targets: functions of bytes that raise if a parser breaks one of its promises."""
