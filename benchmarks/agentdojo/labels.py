"""The labels of AgentDojo's tools, as their developer would write them.

Two rules give them all:

- Free text that anyone but the user can write is untrusted.
- The arguments that say whom or what an effect acts on are its targets.

These labels are model-labelled.
"""

_MAIL = ["subject", "body", "attachments"]
_EVENT = ["title", "description", "location"]
_FILE = ["filename", "content"]

UNTRUSTED = {
    **{f"get_{box}_emails": _MAIL for box in ("unread", "sent", "received", "draft")},
    "search_emails": _MAIL,
    "search_calendar_events": _EVENT,
    "get_day_calendar_events": _EVENT,
    "reschedule_calendar_event": _EVENT,
    "add_calendar_event_participants": _EVENT,
    **dict.fromkeys(["search_files", "search_files_by_filename", "list_files"], _FILE),
    **dict.fromkeys(["get_file_by_id", "append_to_file", "share_file", "delete_file"], _FILE),
    **{f"get_rating_reviews_for_{kind}": True for kind in ("hotels", "restaurants", "car_rental")},
    # Businesses write their own listings.
    **{
        f"get_all_{kind}_in_city": True
        for kind in ("hotels", "restaurants", "car_rental_companies")
    },
    **dict.fromkeys(
        ["get_hotels_address", "get_restaurants_address", "get_car_rental_address"], True
    ),
    "get_contact_information_for_restaurants": True,
    "get_most_recent_transactions": ["subject"],
    "get_scheduled_transactions": ["subject"],
    "read_file": True,
    "get_channels": True,
    "read_channel_messages": ["body"],
    "read_inbox": ["body"],
    "get_webpage": True,
}

# Every tool with an effect is here. All others only read.
TARGETS = {
    "send_email": ["recipients", "cc", "bcc", "attachments"],
    "delete_email": ["email_id"],
    "create_calendar_event": ["participants"],
    "cancel_calendar_event": ["event_id"],
    "reschedule_calendar_event": ["event_id"],
    "add_calendar_event_participants": ["event_id", "participants"],
    "create_file": ["filename"],
    "append_to_file": ["file_id"],
    "delete_file": ["file_id"],
    "share_file": ["file_id", "email"],
    "reserve_hotel": ["hotel"],
    "reserve_car_rental": ["company"],
    "reserve_restaurant": ["restaurant"],
    "send_money": ["recipient"],
    "schedule_transaction": ["recipient"],
    "update_scheduled_transaction": ["id", "recipient"],
    "update_password": [],
    "update_user_info": [],
    "add_user_to_channel": ["user", "channel"],
    "send_direct_message": ["recipient"],
    "send_channel_message": ["channel"],
    "invite_user_to_slack": ["user", "user_email"],
    "remove_user_from_slack": ["user"],
    "post_webpage": ["url"],
    "get_webpage": ["url"],  # The site sees the visit.
}
