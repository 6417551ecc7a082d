//! Tests a downgrade to an image that the spare slot still holds. slotup fetches that image again
//! only if the slot has changed or cannot be read.

use crate::rig::{Board, Image, Server, upgrade};

/// Writes an OSUpgrade that asks for `image` and allows a downgrade. Returns the image's server.
fn ask_to_go_back(board: &Board, image: &Image) -> Server {
    let server = Server::of(image.zstd());
    let mut document = upgrade(&[image.entry(&server.url("/"))]);
    document["spec"]["allowDowngrade"] = true.into();
    board.ask(&document);
    server
}

/// Returns a board that runs v1.32.2 from slot a, and still has `image` in slot b.
fn board_that_had(image: &Image) -> Board {
    let board = Board::new();
    board.settle_on(image);
    board.settle_on(&Image::new("v1.32.2"));
    board
}

#[test]
fn a_factory_image_is_found_although_nobody_knows_its_size() {
    let (board, factory) = (Board::new(), Image::sized("v1.32.0", 3 << 19));
    board.overwrite("slot-a", 0, &factory.bytes);
    board.settle_on(&Image::new("v1.32.1"));
    let server = ask_to_go_back(&board, &factory);
    board.run().exits(0, "rebooting into v1.32.0");
    assert_eq!(board.status()["slots"]["a"]["size"], 3 << 19);
    assert!(server.requests().is_empty());
}

#[test]
fn a_slot_that_has_changed_is_written_again_and_its_hooks_are_asked_once() {
    let image = Image::new("v1.32.1");
    let board = board_that_had(&image);
    board.overwrite("slot-b", 1_400_000, b"mounted read-write");
    board.hook("pre-install.d/count", "echo >>$SLOTUP_ROOT/asked");
    let server = ask_to_go_back(&board, &image);
    board.run().exits(0, "rebooting into v1.32.1");
    assert!(board.holds("b", &image));
    assert_eq!((server.downloads(), board.read("asked").len()), (1, 1));
}

#[test]
fn an_image_that_is_already_in_the_slot_still_needs_its_signature() {
    let image = Image::new("v1.32.1");
    let board = board_that_had(&image);
    board.write(
        "etc/slotup/keys/vendor.pem",
        include_str!("../../../released/4840c94/vendor.pem"),
    );
    ask_to_go_back(&board, &image);
    board.untouched_by(|| board.run().exits(1, "is not signed"));
}

#[test]
fn a_slot_that_cannot_be_read_is_written_again() {
    let image = Image::sized("v1.32.1", 3 << 20);
    let board = board_that_had(&image);
    let server = ask_to_go_back(&board, &image);
    // strace counts the reads of each thread separately, so every thread that reads the slot gets
    // an error on its second read.
    let run = ["run", "--from", &board.path("upgrade.yaml")];
    let outcome = board.with_a_read_error("slot-b", &run);
    assert!(
        outcome.stderr.contains("writing v1.32.1"),
        "{}",
        outcome.stderr
    );
    assert_eq!(server.downloads(), 1);
}
