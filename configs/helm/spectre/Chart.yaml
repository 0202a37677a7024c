apiVersion: v2
name: spectre
description: The SPECTRE gateway, in front of your engines or beside each target
type: application
version: 0.1.0
appVersion: 0.1.0
