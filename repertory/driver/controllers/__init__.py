"""The controllers: each gives one kind of role its orders, and hears its reports."""
