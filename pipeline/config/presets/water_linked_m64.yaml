# The default task over Water Linked's M64 acoustic modem: 8 bytes, once a second, 1.5 to 2.5 s late.
# A step lasts 1 s, and one modem gets through in each. One byte is left for the sender's id.
# The loss rate is an assumption: measure your own.
extends: quick
channel: {message_bits: 56, delay_steps: [2, 3], drop: 0.1, max_senders: 1}
rounds:
  open: {steps: 1000000}
  gated: {steps: 1000000}
