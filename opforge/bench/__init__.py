"""Times ops beside their peers."""
